"""The options, defined once for the command line, pipeline files and Python.

The command line's help and Airflow's scheduler import this package, so it loads neither pyarrow nor Numba.
"""
