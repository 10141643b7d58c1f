<mujoco model="walker">
  <compiler angle="radian" />
  <option timestep="0.02" integrator="implicitfast" cone="elliptic" />
  <size memory="256K" />
  <default>
    <geom type="capsule" size="0.0375" density="400" conaffinity="0" solref="0.04 1" />
    <joint axis="0 1 0" />
    <default class="limb"><joint armature="0.04" damping="1.2" /></default>
    <position kp="30" ctrlrange="-0.6 0.6" />
  </default>
  <worldbody>
    <light pos="0 -2 3" />
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" />
    <body name="torso" pos="0 0 0.9">
      <joint name="x" type="slide" axis="1 0 0" />
      <joint name="z" type="slide" axis="0 0 1" />
      <joint name="pitch" />
      <geom size="0.05" fromto="-0.3500 0 0 0.3500 0 0" />
      <body name="hip0" pos="-0.3500 0 0.0000" euler="0 0.0000 0" childclass="limb"><joint name="hip0" /><geom fromto="0 0 0 0 0 -0.2000" /><body name="knee0" pos="0.0000 0 -0.2000" euler="0 0.0000 0" childclass="limb"><joint name="knee0" /><geom fromto="0 0 0 0 0 -0.1200" /></body></body>
      <body name="hip1" pos="0.0000 0 0.0000" euler="0 0.0000 0" childclass="limb"><joint name="hip1" /><geom fromto="0 0 0 0 0 -0.2000" /><body name="knee1" pos="0.0000 0 -0.2000" euler="0 0.0000 0" childclass="limb"><joint name="knee1" /><geom fromto="0 0 0 0 0 -0.1200" /></body></body>
      <body name="hip2" pos="0.3500 0 0.0000" euler="0 0.0000 0" childclass="limb"><joint name="hip2" /><geom fromto="0 0 0 0 0 -0.2000" /><body name="knee2" pos="0.0000 0 -0.2000" euler="0 0.0000 0" childclass="limb"><joint name="knee2" /><geom fromto="0 0 0 0 0 -0.1200" /></body></body>
    </body>
  </worldbody>
  <actuator>
    <position name="hip0" joint="hip0" />
    <position name="knee0" joint="knee0" />
    <position name="hip1" joint="hip1" />
    <position name="knee1" joint="knee1" />
    <position name="hip2" joint="hip2" />
    <position name="knee2" joint="knee2" />
  </actuator>
</mujoco>