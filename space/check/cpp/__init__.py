"""Finds the template instantiations in C++ source and in compilers' errors."""
