"""Recipes: one YAML file for each row of the papers' tables."""
