// Where one thread's elements lie in each of several tensors of one shape. Axes are listed from the innermost.
layout(constant_id = 2) const uint kRank = 2;

// How a thread's run of elements lies in a tensor.
const uint kVector = 0, kRepeated = 1, kStrided = 2;

struct Tensor {
  uint type, run;
  uint strides[8];
};

TABLE {
  uint item_count, width;
  Divisor sizes[8];
  Tensor tensors[9];  // The result first.
  uvec2 program[16];  // An opcode and three registers, a byte each, and a constant.
};

uint place[kRank];

void find_place(uint item, uint run) {
  UNROLL for (uint axis = 0; axis + 1 < kRank; ++axis) place[axis] = take(item, sizes[axis]);
  place[kRank - 1] = item;
  place[0] *= run;
}

uint index_in(uint tensor) {
  uint index = 0;
  UNROLL for (uint axis = 0; axis < kRank; ++axis) index += place[axis] * tensors[tensor].strides[axis];
  return index;
}
