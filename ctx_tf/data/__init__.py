"""Labelled directories to TFRecords, and back."""
