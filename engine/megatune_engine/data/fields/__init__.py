"""The names and values of fields, as the readers of formats, layouts and messages all interpret them."""
