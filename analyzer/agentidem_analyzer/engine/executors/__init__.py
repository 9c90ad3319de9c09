"""Where the stages run: in this process, on all cores, or on a Dask cluster."""
