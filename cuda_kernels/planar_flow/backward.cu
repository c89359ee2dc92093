// The backward pass of a planar flow whose w and u serve all rows. flow.cuh has the formula, and
// tile.cuh the way that rows are split over threads.
//
// Sums over rows go from lanes to warps to blocks, and `parameter_gradients` adds up the blocks.
// Their order is fixed, so the same inputs give the same bits.
//
// Shared memory holds StagedStep[kChunk], Sums[kWarps][kChunk] and, if kSharedTrail, the trail.
#include "common/reduce.cuh"
#include "planar_flow/tile.cuh"

// One step's gradients, summed over some rows. Element e of lane l lies at e * kLanes + l.
struct alignas(16) Sums {
  float w[kAlignedWidth], v[kAlignedWidth];
  Scalars scalars;
};
constexpr int kSumFloats = sizeof(Sums) / sizeof(float);
static_assert(kSumFloats == kStepFloats, "the launch plan's sizes are off");

// Adds the warp's rows to `sums`, each weighted by its own x.
__device__ __forceinline__ void accumulate(float* sums, float x, const Part (&parts)[kRows]) {
  Part total = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) Row::add_scaled(total, of_row(x, r), parts[r]);
  scatter_sums<kLanes>(total, [&](int e, float sum) { sums[e * kLanes + Row::lane()] += sum; });
}

// Moves floats [Begin, End) of a chunk's sums from the warps to the block's own entries in `block_sums`.
template <int Begin, int End>
__device__ __forceinline__ void flush(Sums* warp_sums, Sums* block_sums, int first, bool fresh) {
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < chunk_size(first) * (End - Begin); i += kThreads) {
    const int j = i / (End - Begin), at = Begin + i % (End - Begin);
    const float sum = ordered_sum<kWarps>(0.0f, [&](int warp) {
      float& part = reinterpret_cast<float*>(warp_sums + warp * kChunk + j)[at];
      const float taken = part;
      part = 0.0f;
      return taken;
    });
    // Only this thread ever adds to this entry, so the order is fixed. An atomic spares it the wait for a load.
    float* const total = reinterpret_cast<float*>(block_sums + i64(first + j) * gridDim.x + blockIdx.x) + at;
    if (fresh) {
      *total = sum;
    } else {
      atomicAdd(total, sum);
    }
  }
}

// Two sweeps over each tile. The first carries the gradient of z from the last step to the first.
// The gradient of w also needs each step's z, so the second replays the moves from the input:
// undoing them from the output would cost as much, and lose digits.
//
// `trail` [gridDim.x, kSteps, kTileRows] takes h and the gradient of z.w from one sweep to the other.
// It is null if they fit in shared memory.
// `block_sums` is [kSteps, gridDim.x]. `grad_z_in` is null if it is not needed.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    planar_flow_backward(i64 rows, Matrix<Z> z_in, Matrix<Out> grad_z_out, Recorded recorded, Z* grad_z_in,
                         float2* trail, Sums* block_sums, const __grid_constant__ Parameters parameters,
                         const __grid_constant__ ParameterGradients gradients,
                         const __grid_constant__ Kept<Matrix<Out>> grad_kept) {
  Sums* const warp_sums = reinterpret_cast<Sums*>(staged + kChunk);
  Sums* const sums = warp_sums + threadIdx.x / kWarpSize * kChunk;
  for (int i = threadIdx.x; i < kWarps * kChunk * kSumFloats; i += kThreads) {
    reinterpret_cast<float*>(warp_sums)[i] = 0.0f;
  }
  trail = kSharedTrail ? reinterpret_cast<float2*>(warp_sums + kWarps * kChunk)
                       : trail + i64(blockIdx.x) * kSteps * kTileRows;
  trail += Tile::own_offset();

  for (i64 start = i64(blockIdx.x) * kTileRows; start < rows; start += i64(gridDim.x) * kTileRows) {
    const Tile tile(start, rows);
    const bool fresh = start == i64(blockIdx.x) * kTileRows;

    Part grad[kRows];
    tile.load(grad, grad_z_out);
    float2 next = recorded.load(kSteps - 1, tile.own_or_last(), rows);
    for (int first = (kSteps - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
      stage(parameters, first, start);
#pragma unroll 1
      for (int j = chunk_size(first) - 1; j >= 0; --j) {
        const int k = first + j;
        const float2 record = next;
        next = recorded.load(max(k - 1, 0), tile.own_or_last(), rows);
        if (grad_kept.has(k)) tile.add(grad, grad_kept[k]);
        const float grad_h = project(grad, Row::load(staged[j].v));
        Response response(tile.scalars(staged[j], parameters, k), record.x, grad_h, record.y);
        if (tile.own >= rows) response.h = response.grad_zw = 0.0f;
        accumulate(sums[j].v, response.h, grad);
        move(grad, response.grad_zw, Row::load(staged[j].w));
#pragma unroll
        for (int slot = 0; slot < kScalars; ++slot) {
          if (!reads(slot) || varies_by_row(slot)) continue;
          const float sum = group_sum<kWarpSize>(tile.owner() ? response.grad[slot] : 0.0f);
          if (threadIdx.x % kWarpSize == 0) sums[j].scalars[slot] += sum;
        }
        if (Row::lane() < kRows) trail[k * kTileRows] = {response.h, response.grad_zw};
        if (tile.owner()) store_scalar_gradients<true>(gradients, k, tile.own, response.grad);
      }
      if constexpr (!kResident) flush<kAlignedWidth, kSumFloats>(warp_sums, block_sums, first, fresh);
    }
    if (grad_z_in) tile.store(grad_z_in, grad);

    Part z[kRows];
    tile.load(z, z_in);
    __syncwarp();
    next = trail[0];
    for (int first = 0; first < kSteps; first += kChunk) {
      if constexpr (!kResident) stage(parameters, first, start);
#pragma unroll 1
      for (int j = 0; j < chunk_size(first); ++j) {
        const float2 mark = next;
        next = trail[min(first + j + 1, kSteps - 1) * kTileRows];
        accumulate(sums[j].w, mark.y, z);
        move(z, mark.x, Row::load(staged[j].v));
      }
      if constexpr (!kResident) flush<0, kAlignedWidth>(warp_sums, block_sums, first, fresh);
    }
    __syncwarp();
  }
  if constexpr (kResident) flush<0, kSumFloats>(warp_sums, block_sums, 0, true);
}

// One block a step: adds up the sums of the backward kernel's blocks, then differentiates the correction.
extern "C" __global__ void __launch_bounds__(kReduceThreads, 1)
    planar_flow_parameter_gradients(i64 blocks, const Sums* block_sums, const __grid_constant__ Parameters parameters,
                                    const __grid_constant__ ParameterGradients gradients) {
  constexpr int kQuads = kSumFloats / 4;
  constexpr int kSlices = kQuads < kReduceThreads ? kReduceThreads / kQuads : 1;
  constexpr int kInFlight = 16;  // so few blocks run that only a thread's own loads can hide the latency
  __shared__ Sums slices[kSlices];
  const int k = blockIdx.x;

  for (int i = threadIdx.x; i < kSlices * kQuads; i += kReduceThreads) {
    float4 sum = {};
    for (int first = i / kQuads; first < blocks; first += kInFlight * kSlices) {
      float4 x[kInFlight] = {};
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int block = first + n * kSlices;
        if (block < blocks) x[n] = __ldg(reinterpret_cast<const float4*>(block_sums + k * blocks + block) + i % kQuads);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) sum = {sum.x + x[n].x, sum.y + x[n].y, sum.z + x[n].z, sum.w + x[n].w};
    }
    reinterpret_cast<float4*>(slices)[i] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kSumFloats; i += kReduceThreads) {
    const auto of_slice = [&](int slice) -> float& { return reinterpret_cast<float*>(slices + slice)[i]; };
    of_slice(0) = ordered_sum<kSlices>(0.0f, of_slice);
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  const Sums& sums = slices[0];
  Part grad_w, grad_v;
#pragma unroll
  for (int e = 0; e < Row::kElements; ++e) {
    grad_w[e] = sums.w[e * kLanes + Row::lane()];
    grad_v[e] = sums.v[e * kLanes + Row::lane()];
  }
  Step(parameters, k, 0).store_gradients(gradients, k, 0, threadIdx.x < kLanes, grad_w, grad_v, sums.scalars);
  if (threadIdx.x == 0) store_scalar_gradients<false>(gradients, k, 0, sums.scalars);
}
