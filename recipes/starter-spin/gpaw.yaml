# The protocol of nio-mno.xyz.gz, for `limpet label --with gpaw --settings gpaw.yaml`.
xc: PBE
spin: true
hubbard_u: {Ni: 6.2, Mn: 3.9}
setups: {Mn: "7"}  # 3s and 3p in the core
cutoff: 700  # at 500 eV, the Pulay stress is as large as that of a 3% strain
k_density: 1.54  # 4 x 4 x 3 and 4 x 4 x 2 points in the four-atom cells
extra:
  nbands: -3  # three empty bands
  convergence: {energy: 1.0e-4, density: 1.0e-3, eigenstates: 1.0e-4}
  symmetry: {point_group: false}  # so that all orderings have the same FFT grid
