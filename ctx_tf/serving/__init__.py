"""Export, prediction, pre-labelling and the HTTP server."""
