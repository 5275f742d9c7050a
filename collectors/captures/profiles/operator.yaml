description: A capture from which operator timings can be taken, because its kernels have types and shapes.
extends: default

kernels:
  require: [types, shapes]
