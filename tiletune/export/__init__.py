"""A run's winners in the forms that engines take: a bundle, a C++ header, Nanoflow's tags."""
