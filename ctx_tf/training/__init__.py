"""Training runs, evaluation runs and the model directory."""
