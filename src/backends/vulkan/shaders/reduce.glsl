// Sum, mean, maximum, minimum and the maximum's position, of rows with any strides. The including shader defines VALUE,
// load_value and store_value. A row has a workgroup, or one thread if kAcross.
layout(constant_id = 2) const bool kAcross = false;
const uint kSum = 0, kMean = 1, kMax = 2, kMin = 3, kArgMax = 4;
const uint kNowhere = ~0u;

shared VALUE values[kThreads];
shared uint positions[kThreads];

void merge(inout VALUE value, inout uint position, VALUE other, uint other_position) {
  if (other_position == kNowhere) return;
  if (kind <= kMean) {
    value += other;
    position = 0;
    return;
  }
  const bool ties = other == value || (other != other && value != value);
  const bool beats = other != other || (kind == kMin ? other < value : other > value);
  if (position == kNowhere || (ties ? other_position < position : beats)) {
    value = other;
    position = other_position;
  }
}

void main() {
  const uint member = kAcross ? 0 : gl_LocalInvocationID.x;
  uint outer = kAcross ? ITEM : GROUP;
  if (outer >= rows) return;
  const uint row = take(outer, inner);
  VALUE value = 0;
  uint position = kNowhere;
  for (uint i = member; i < width; i += kAcross ? 1 : kThreads) {
    merge(value, position, load_value(outer * x_strides.x + row * x_strides.y + i * x_strides.z), i);
  }
  for (uint apart = kAcross ? 0 : kThreads / 2; apart > 0; apart /= 2) {
    values[member] = value;
    positions[member] = position;
    barrier();
    if (member < apart) merge(value, position, values[member + apart], positions[member + apart]);
    barrier();
  }
  if (member != 0) return;
  const uint index = outer * result_strides.x + row * result_strides.y;
  if (kind == kArgMax) AT64(result, index) = uvec2(position, 0);
  else store_value(index, kind == kMean ? value / VALUE(width) : value);
}
