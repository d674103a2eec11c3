"""Conversion of labelled images to TFRecords."""
