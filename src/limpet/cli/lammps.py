"""`limpet lammps`."""


def lammps() -> None:
    raise NotImplementedError
