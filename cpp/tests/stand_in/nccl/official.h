// NVIDIA's nccl.h without the toolkit's small floating-point types. It includes their headers but
// does not use them; they are slow to compile and need a further package.
#pragma once

#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <nccl.h>
