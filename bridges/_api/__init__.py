"""What users call: install(), arrays and views, graph memory, the doctor and IPython."""
