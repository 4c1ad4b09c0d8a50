// Products of bfloat16 on matrix units that take it.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_bfloat16 : require
#define OPERAND bfloat16_t
#include "product_on_matrices.glsl"
