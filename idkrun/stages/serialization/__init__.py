"""The model file: its JSON schema, and the codecs that the schema is built from."""
