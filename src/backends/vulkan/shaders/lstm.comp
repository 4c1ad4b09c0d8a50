// One step of an LSTM. A subgroup makes one unit of one sequence; the weight comes from the cache at each step. The
// cell state stays in the result's last row.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"

struct Operands {
  uint64_t gates, weight, bias, hidden, cell;
};

struct Strides {
  uint gates_step, weight, bias, hidden, cell, gates_batch;
};

ARGUMENTS(uint64_t result; Operands operands[2];);

TABLE {
  uint directions, steps, batch, size;
  uvec4 quarters;  // Of the input, forget, cell and output gates.
  uint reversed;
  uvec2 result_strides;
  Strides strides[2];
};

void main() {
  uint direction = GROUP * (kThreads / kLanes) + gl_SubgroupID;
  const uint unit = take(direction, size), sequence = take(direction, batch);
  if (direction >= directions) return;
  const Operands given = direction == 0 ? operands[0] : operands[1];
  const Strides apart = strides[direction];
  const bool is_backward = direction == 1 || reversed != 0, is_first = round_number == 0;
  const uint now = is_backward ? steps - 1 - round_number : round_number;
  const uint own = sequence * result_strides.y + direction * size;
  const uvec4 rows = quarters * size + unit;

  const uint64_t hidden = is_first ? given.hidden : result;
  const uint hidden_start = is_first ? sequence * apart.hidden : (is_backward ? now + 1 : now - 1) * result_strides.x + own;
  const uint cell_index = steps * result_strides.x + own + unit;
  vec4 gates = vec4(0), sums = vec4(0);
  UNROLL for (uint gate = 0; gate < 4; ++gate) {
    gates[gate] = load(kFloat32, given.gates, now * apart.gates_step + sequence * apart.gates_batch + rows[gate]);
    if (given.bias != 0) gates[gate] += load(kFloat32, given.bias, rows[gate]);
  }
  float cell = 0;
  if (!is_first) cell = load(kFloat32, result, cell_index);
  else if (given.cell != 0) cell = load(kFloat32, given.cell, sequence * apart.cell + unit);
  for (uint first = LANE; first < size && hidden != 0; first += 8 * kLanes) {
    UNROLL for (uint i = 0; i < 8; ++i) {
      const uint column = min(first + i * kLanes, size - 1);
      vec4 weights;
      UNROLL for (uint gate = 0; gate < 4; ++gate) weights[gate] = load(kFloat32, given.weight, rows[gate] * apart.weight + column);
      const vec4 terms = weights * load(kFloat32, hidden, hidden_start + column);
      sums += first + i * kLanes < size ? terms : vec4(0);
    }
  }
  gates += subgroupAdd(sums);
  if (LANE != 0) return;
  cell = sigmoid(gates.y) * cell + sigmoid(gates.x) * hyperbolic_tangent(gates.z);
  store(kFloat32, result, cell_index, cell);
  store(kFloat32, result, now * result_strides.x + own + unit, sigmoid(gates.w) * hyperbolic_tangent(cell));
}
