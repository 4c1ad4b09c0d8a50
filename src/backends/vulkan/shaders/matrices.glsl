// The device's cooperative matrices: float16 [kM, kK] times [kK, kN], summed in float32.
layout(constant_id = 15) const uint kM = 16;
layout(constant_id = 16) const uint kN = 16;
layout(constant_id = 17) const uint kK = 16;

#define LEFT coopmat<float16_t, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define RIGHT coopmat<float16_t, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define SUMS coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define NARROW_SUMS coopmat<float16_t, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
