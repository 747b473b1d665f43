"""Building and timing on the workers of a Dask cluster. Importing its modules needs Dask."""
