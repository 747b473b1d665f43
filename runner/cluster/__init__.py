"""Builds and times kernels on the workers of a Dask cluster. Importing its modules needs Dask."""
