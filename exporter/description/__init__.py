"""From a graph to a placed description. It shares no reasoning with the placement check, which judges its work."""
