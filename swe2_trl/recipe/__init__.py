"""Recipes: one flat YAML file that holds a run's config, its model and its data."""
