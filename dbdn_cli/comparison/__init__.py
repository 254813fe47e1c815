"""Shows several methods on one crop, as a figure or as a page with a viewer."""
