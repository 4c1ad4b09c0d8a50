// A workgroup's tile of x [batch, positions, channels]: a chunk of positions by up to 64 channels. A thread keeps to
// four channels, and steps through the positions.
layout(constant_id = 2) const uint kType = 0;
layout(constant_id = 3) const bool kAligned = false;

struct Tiles {
  uint positions, channels;
  uvec2 x_strides;
  uint lanes_across, across, chunk_positions, chunks;
};

struct Share {
  uint image, chunk, channel, first, end, step;
};

Share find_share(Tiles tiles, uint group) {
  Share share;
  uint row = gl_LocalInvocationID.x;
  share.channel = 4 * (take(group, tiles.across) * tiles.lanes_across + take(row, tiles.lanes_across));
  share.chunk = take(group, tiles.chunks);
  share.image = group;
  share.first = share.chunk * tiles.chunk_positions + row;
  share.end = share.channel < tiles.channels ? min(tiles.positions, (share.chunk + 1) * tiles.chunk_positions) : 0;
  share.step = kThreads / tiles.lanes_across;
  return share;
}

// Loads come four at a time, to hide their latency. Those past the end repeat the last.
void load_positions(Tiles tiles, Share share, uint64_t x, uint first, out vec4 values[4]) {
  UNROLL for (uint i = 0; i < 4; ++i) {
    const uint position = first + i * share.step < share.end ? first + i * share.step : first;
    const uint index = share.image * tiles.x_strides.x + position * tiles.x_strides.y + share.channel;
    values[i] = load_run(kType, kAligned, x, index, tiles.channels - share.channel);
  }
}
