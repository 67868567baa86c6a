"""Writing a placed description, once it is proven to be the model."""
