"""Several ranks, under a real `mpirun`."""
