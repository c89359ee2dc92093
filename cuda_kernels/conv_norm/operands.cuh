// The tensors that a stage's first activation may read: a residual of x's shape, and a slope for each channel.
#pragma once

#include "conv_norm/stage.cuh"
#include "conv_norm/image_tensor.cuh"

struct OperandTensors {
  ImageTensor<Residual> residual;
  Strided<Slope, 1> slope;

  // Those of the thread's channels.
  __device__ Array<float, kPack> slopes(const Worker& worker) const {
    return array<kPack>([&](int j) {
      return slope.get(worker.first_channel + min(worker.slot() + j, worker.channels - 1), 0.0f);
    });
  }

  // [cell][0][channel]. All threads must call it.
  __device__ auto residuals(const Worker& worker, Span tile, const Array<Cell, kAhead>& cells) const {
    if constexpr (kResidual) {
      return residual.windows<kTurnsResidual>(worker, tile, cells);
    } else {
      return Array<Array<Floats<kPack>, 1>, kAhead>{};
    }
  }
};
