// The kernels of training, other than attention.
#pragma once
