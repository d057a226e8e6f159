"""Everything that ties rabbet to PyTorch. Only `hook` may be imported before PyTorch is."""
