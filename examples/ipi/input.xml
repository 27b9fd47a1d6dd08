<!-- Path-integral MD of lithium hydride. In this folder: limpet ipi input.xml -m starter -->
<simulation verbosity="quiet">
  <total_steps>100</total_steps>
  <prng><seed>1</seed></prng>
  <output prefix="lih">
    <properties filename="out" stride="10">
      [step, time{femtosecond}, conserved{electronvolt}, potential{electronvolt},
       kinetic_cv{electronvolt}, temperature{kelvin}, pressure_cv{gigapascal}]
    </properties>
    <trajectory filename="centroid" stride="50" format="ase">x_centroid</trajectory>
  </output>
  <ffsocket name="model" mode="unix"><address>limpet</address></ffsocket>
  <system>
    <initialize nbeads="8">
      <file mode="ase">lih.xyz</file>
      <velocities mode="thermal" units="kelvin">300</velocities>
    </initialize>
    <forces><force forcefield="model"/></forces>
    <ensemble><temperature units="kelvin">300</temperature></ensemble>
    <motion mode="dynamics">
      <dynamics mode="nvt">
        <timestep units="femtosecond">1</timestep>
        <thermostat mode="pile_g"><tau units="femtosecond">50</tau></thermostat>
      </dynamics>
    </motion>
  </system>
</simulation>
