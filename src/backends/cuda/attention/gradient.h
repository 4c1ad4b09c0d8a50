// The kernels of AttentionGradient.
#pragma once
