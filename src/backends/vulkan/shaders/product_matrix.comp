// Products of float16 on matrix units.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "product_on_matrices.glsl"
