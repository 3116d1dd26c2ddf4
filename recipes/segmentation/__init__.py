"""A 3D U-Net that labels each voxel of a scan."""
