"""Paths and URIs: the only package that touches a file system."""
