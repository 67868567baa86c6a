"""The TFLite format: one data model, with a reader and a writer. LiteRT's schema is imported only when it is needed."""
