// A planar flow whose w and u serve all rows. flow.cuh has the formula.
//
// A group of kLanes lanes keeps kRows rows in registers through all steps, so z is read once and
// written once. The group's dot products are summed together, which leaves each lane with one
// row's: tanh and log then run once a row, not once a lane.
//
// Blocks stride over tiles of rows. Each corrects u for itself, and stages w and v in shared memory,
// kChunk steps at a time. If all steps fit, that happens once a block, and otherwise once a tile.
//
// Sums over rows go from lanes to warps to blocks, and `parameter_gradients` adds up the blocks.
// There are no atomics, so the same inputs give the same bits.
#include "planar_flow/flow.cuh"

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kGroupsPerWarp = kWarpSize / kLanes;
constexpr int kTileRows = kThreads / kLanes * kRows;
constexpr bool kResident = kChunk == kSteps;

constexpr int kAlignedWidth = ceil_div(Row::kPadded, 4) * 4;

struct alignas(16) StagedStep {
  float w[kAlignedWidth], v[kAlignedWidth];
  Scalars scalars;
};

// One step's gradients, summed over some rows. Element e of lane l lies at e * kLanes + l.
struct alignas(16) Sums {
  float w[kAlignedWidth], v[kAlignedWidth];
  Scalars scalars;
};
constexpr int kSumFloats = sizeof(Sums) / sizeof(float);
static_assert(kSumFloats == kStepFloats && sizeof(StagedStep) == sizeof(Sums), "the launch plan's sizes are off");

// StagedStep[kChunk], followed in the backward pass by Sums[kWarps][kChunk].
extern __shared__ StagedStep staged[];

// The rows of one tile that a thread works on.
struct Tile {
  i64 rows, first, own;  // `own` is the row whose scalars this lane computes

  __device__ Tile(i64 start, i64 rows) : rows(rows), first(start + offset(0)), own(start + own_offset()) {}

  // Neighbouring groups take neighbouring rows, so that a warp's accesses are contiguous.
  __device__ static int offset(int r) {
    return (threadIdx.x / kWarpSize * kRows + r) * kGroupsPerWarp + threadIdx.x % kWarpSize / kLanes;
  }
  __device__ static int own_offset() { return offset(Row::lane() % kRows); }

  // With more lanes than rows, several lanes compute one row's scalars. Only one of them counts.
  __device__ bool owner() const { return own < rows && Row::lane() < kRows; }
  __device__ i64 own_or_last() const { return min(own, rows - 1); }

  template <class T>
  __device__ __forceinline__ void load(Part (&parts)[kRows], const Matrix<T>& matrix) const {
    Row::load(parts, matrix, first, kGroupsPerWarp, rows);
  }

  template <class T>
  __device__ __forceinline__ void store(T* matrix, const Part (&parts)[kRows]) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const i64 row = first + r * kGroupsPerWarp;
      if (row < rows) Row::store(matrix + row * kDim, parts[r]);
    }
  }

  __device__ __forceinline__ Scalars scalars(const StagedStep& step, const Parameters& parameters, int k) const {
    Scalars scalars = step.scalars;
    if constexpr (varies_by_row(kB)) scalars[kB] = parameters.b[k][own_or_last()];
    if constexpr (varies_by_row(kC)) scalars[kC] = parameters.c[k][own_or_last()];
    return scalars;
  }
};

// The dot product of `vector` with this lane's own row.
__device__ __forceinline__ float project(const Part (&parts)[kRows], const Part& vector) {
  Floats<kRows> partial;
#pragma unroll
  for (int r = 0; r < kRows; ++r) partial[r] = Row::partial_dot(parts[r], vector);
  return group_sums<kLanes>(partial);
}

// Row r's value of `x`, from the lane that computed it.
__device__ __forceinline__ float of_row(float x, int r) {
  return kRows == 1 ? x : __shfl_sync(kAllLanes, x, r, kLanes);
}

// Adds x * vector to every row, with each row's own x.
__device__ __forceinline__ void move(Part (&parts)[kRows], float x, const Part& vector) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) Row::add_scaled(parts[r], of_row(x, r), vector);
}

// Adds the warp's rows to `sums`, each weighted by its own x.
__device__ __forceinline__ void accumulate(float* sums, float x, const Part (&parts)[kRows]) {
  Part total = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) Row::add_scaled(total, of_row(x, r), parts[r]);
  scatter_sums<kLanes>(total, [&](int e, float sum) { sums[e * kLanes + Row::lane()] += sum; });
}

__device__ __forceinline__ int chunk_size(int first) { return kResident ? kSteps : min(kChunk, kSteps - first); }

// Makes the chunk that begins at step `first` available, if the tile at `start` does not find it
// there already. Each group of lanes prepares one step.
__device__ __forceinline__ void stage(const Parameters& parameters, int first, i64 start) {
  if (kResident && start >= i64(gridDim.x) * kTileRows) return;
  if constexpr (!kResident) __syncthreads();
  const int count = chunk_size(first);
  for (int warp_first = threadIdx.x / kWarpSize * kGroupsPerWarp; warp_first < count; warp_first += kThreads / kLanes) {
    const int j = warp_first + threadIdx.x % kWarpSize / kLanes;
    const Step step(parameters, first + min(j, count - 1), 0);
    if (j < count) {
      Row::store(staged[j].w, step.w);
      Row::store(staged[j].v, step.v);
      if (Row::lane() == 0) staged[j].scalars = step.scalars;
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    planar_flow_forward(i64 rows, Matrix<Z> z_in, Out* z_out, Records records,
                        const __grid_constant__ Parameters parameters) {
  for (i64 start = i64(blockIdx.x) * kTileRows; start < rows; start += i64(gridDim.x) * kTileRows) {
    const Tile tile(start, rows);
    Part z[kRows];
    tile.load(z, z_in);
    float log_det = 0.0f;
    for (int first = 0; first < kSteps; first += kChunk) {
      stage(parameters, first, start);
#pragma unroll 2
      for (int j = 0; j < chunk_size(first); ++j) {
        const int k = first + j;
        const float zw = project(z, Row::load(staged[j].w));
        const auto response = respond(tile.scalars(staged[j], parameters, k))({zw});
        move(z, response[0], Row::load(staged[j].v));
        log_det += response[1];
        if (tile.owner()) records.store_step(k * rows + tile.own, zw, response[1]);
      }
    }
    tile.store(z_out, z);
    if (kSumLogDet && tile.owner()) records.log_det[tile.own] = Out(log_det);
  }
}

// Moves floats [begin, end) of a chunk's sums from the warps to the block's own entries in `block_sums`.
__device__ __forceinline__ void flush(Sums* warp_sums, Sums* block_sums, int first, int begin, int end, bool fresh) {
  __syncthreads();
  for (int i = threadIdx.x; i < chunk_size(first) * (end - begin); i += kThreads) {
    const int j = i / (end - begin), at = begin + i % (end - begin);
    float& total = reinterpret_cast<float*>(block_sums + i64(first + j) * gridDim.x + blockIdx.x)[at];
    float sum = fresh ? 0.0f : total;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      float& part = reinterpret_cast<float*>(warp_sums + warp * kChunk + j)[at];
      sum += part;
      part = 0.0f;
    }
    total = sum;
  }
}

// Two sweeps over each tile. The first carries the gradient of z from the last step to the first.
// The gradient of w also needs each step's z, so the second replays the moves from the input:
// undoing them from the output would cost as much, and lose digits.
//
// `trail` [gridDim.x, kSteps, kTileRows] takes h and the gradient of z.w from one sweep to the other.
// `block_sums` is [kSteps, gridDim.x]. `grad_z_in` is null if it is not needed.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    planar_flow_backward(i64 rows, Matrix<Z> z_in, Matrix<Out> grad_z_out, Recorded recorded, Z* grad_z_in,
                         float2* trail, Sums* block_sums, const __grid_constant__ Parameters parameters,
                         const __grid_constant__ ParameterGradients gradients) {
  Sums* const warp_sums = reinterpret_cast<Sums*>(staged + kChunk);
  Sums* const sums = warp_sums + threadIdx.x / kWarpSize * kChunk;
  for (int i = threadIdx.x; i < kWarps * kChunk * kSumFloats; i += kThreads) {
    reinterpret_cast<float*>(warp_sums)[i] = 0.0f;
  }
  trail += i64(blockIdx.x) * kSteps * kTileRows + Tile::own_offset();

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
      if constexpr (!kResident) flush(warp_sums, block_sums, first, kAlignedWidth, kSumFloats, fresh);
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
      if constexpr (!kResident) flush(warp_sums, block_sums, first, 0, kAlignedWidth, fresh);
    }
    __syncwarp();
  }
  if constexpr (kResident) flush(warp_sums, block_sums, 0, 0, kSumFloats, true);
}

// One block a step: adds up the sums of the backward kernel's blocks, then differentiates the correction.
extern "C" __global__ void __launch_bounds__(kReduceThreads)
    planar_flow_parameter_gradients(i64 blocks, const Sums* block_sums, const __grid_constant__ Parameters parameters,
                                    const __grid_constant__ ParameterGradients gradients) {
  constexpr int kQuads = kSumFloats / 4;
  constexpr int kSlices = kQuads < kReduceThreads ? kReduceThreads / kQuads : 1;
  __shared__ Sums slices[kSlices];
  const int k = blockIdx.x;

  for (int i = threadIdx.x; i < kSlices * kQuads; i += kReduceThreads) {
    float4 sum = {};
#pragma unroll 8
    for (int block = i / kQuads; block < blocks; block += kSlices) {
      const float4 x = __ldg(reinterpret_cast<const float4*>(block_sums + k * blocks + block) + i % kQuads);
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    reinterpret_cast<float4*>(slices)[i] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kSumFloats; i += kReduceThreads) {
    float sum = 0.0f;
    for (int slice = 0; slice < kSlices; ++slice) sum += reinterpret_cast<float*>(slices + slice)[i];
    reinterpret_cast<float*>(slices)[i] = sum;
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
