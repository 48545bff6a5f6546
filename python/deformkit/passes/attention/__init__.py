"""Fuse deformable attention into MSDeformAttn, and fold the nodes before it into that node."""
