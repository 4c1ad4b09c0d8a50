// The device's cooperative matrices: 16-bit [kM, kK] times [kK, kN], summed in float32.
layout(constant_id = 14) const uint kM = 16;
layout(constant_id = 15) const uint kN = 16;
layout(constant_id = 16) const uint kK = 16;

#ifndef OPERAND
#define OPERAND float16_t
#endif
#define LEFT coopmat<OPERAND, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define RIGHT coopmat<OPERAND, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define SUMS coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define NARROW_SUMS coopmat<float16_t, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Makes what this subgroup's lanes wrote to shared memory visible to each other.
void subgroup_sync() {
  controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}
