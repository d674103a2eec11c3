"""The Model Garden task: inputs, losses and steps."""
