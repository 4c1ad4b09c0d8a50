// The shape of a product's tile, and of the part that one subgroup, or one thread, sums.
layout(constant_id = 7) const bool kMakesSums = false;  // Raw float32 sums, for product_finish.comp.
layout(constant_id = 8) const uint kTileRows = 128;
layout(constant_id = 9) const uint kTileColumns = 128;
layout(constant_id = 10) const uint kPartRows = 32;
layout(constant_id = 11) const uint kPartColumns = 32;
layout(constant_id = 12) const uint kRowVectors = 4;
layout(constant_id = 13) const uint kSharedVectors = 1024;
layout(constant_id = 17) const bool kHalo = false;  // See halo.glsl.
