"""An HTTP server with TensorFlow Serving's REST API. It needs the extra `serve`."""
