// AUPD with ridge and the strict stopping rule, by hand in CUDA. It makes the simulator's draws,
// so each trial earns what the simulator's does. ridge_cuda.py defines the names in capitals.
// Outcome 0 is the reward. The inverse covariance is rootᵀ root, with root lower triangular.

#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

struct alignas(16) Vector { float at[FEATURES]; };
struct Model { Vector root[FEATURES], weights[OUTCOMES]; };
struct Job { int horizon; float budget; };
struct Estimate { float mean[OUTCOMES], width; };
struct Draws { unsigned first_row; float noise[OUTCOMES]; };

// The first word of Threefry-2x32-20, with the key (0, trial) and the counter (t, stream).
__device__ inline unsigned bits(unsigned trial, unsigned t, unsigned stream) {
  const unsigned schedule[] = {0, trial, trial ^ 0x1BD11BDA};
  const unsigned rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  unsigned a = t, b = stream + trial;
  UNROLLED(step, 20) {
    a += b;
    b = a ^ (b << rotations[step % 8] | b >> (32 - rotations[step % 8]));
    const unsigned n_keys = step / 4 + 1;
    if (step % 4 == 3) a += schedule[n_keys % 3], b += schedule[(n_keys + 1) % 3] + n_keys;
  }
  return a;
}

__device__ inline Draws draw(unsigned trial, unsigned t) {
  const unsigned streams[] = {NOISE_STREAM_0, NOISE_STREAM_1, NOISE_STREAM_2};
  Draws made = {bits(trial, t, CONTEXT_STREAM) % CONTEXTS * ARMS};
  UNROLLED(k, OUTCOMES) {
    const float uniform = ((bits(trial, t, streams[k]) >> 9) + 0.5f) / (1 << 23);
    made.noise[k] = NOISE * sqrtf(2) * erfinvf(2 * uniform - 1);
  }
  return made;
}

// The compiler would move a plain load down to its first use.
__device__ inline Vector load(const Vector& row) {
  Vector x;
  UNROLLED(i, FEATURES / 4) ((float4*)x.at)[i] = __ldg((const float4*)row.at + i);
  return x;
}

__device__ inline float dot(const Vector& a, const Vector& b, int length = FEATURES) {
  float total = 0;
  UNROLLED(i, length) total += a.at[i] * b.at[i];
  return total;
}

__device__ inline Estimate estimate(const Model& model, const Vector& x, Vector& whitened) {
  Estimate found;
  UNROLLED(j, FEATURES) whitened.at[j] = dot(model.root[j], x, j + 1);
  UNROLLED(k, OUTCOMES) found.mean[k] = dot(model.weights[k], x);
  found.width = BETA * sqrtf(dot(whitened, whitened));
  return found;
}

struct Pacing {
  float queue[OUTCOMES] = {}, spent[OUTCOMES] = {}, earned = 0;

  __device__ float score(const Job& job, const Estimate& arm) const {
    float total = job.budget * rsqrtf(job.horizon) * __saturatef(arm.mean[0] + arm.width);
    UNROLLED(k, OUTCOMES) if (k) total -= queue[k] * __saturatef(arm.mean[k] - arm.width);
    return total;
  }

  // It gives false if a budget is overdrawn, and else each outcome's error of prediction.
  __device__ bool pay(const Job& job, const Estimate& arm, const float* means, const Draws& draws,
                      float* errors) {
    bool is_within = true;
    UNROLLED(k, OUTCOMES) {
      const float seen = means[k] + draws.noise[k], lower = __saturatef(arm.mean[k] - arm.width);
      errors[k] = seen - arm.mean[k];
      if (k == 0) continue;
      spent[k] += seen;
      is_within &= spent[k] <= job.budget;
      queue[k] = fmaxf(queue[k] + lower - job.budget / job.horizon, 0);
    }
    earned += is_within ? means[0] : 0;
    return is_within;
  }
};

__device__ inline void start_column(Model& model, int i) {
  UNROLLED(j, FEATURES) model.root[j].at[i] = i == j ? rsqrtf(REG) : 0;
  UNROLLED(k, OUTCOMES) model.weights[k].at[i] = 0;
}

// A rank-one update by Givens rotations. They are the same for all columns.
struct Update {
  Vector whitened, cosine, sine;
  float step[OUTCOMES];

  __device__ Update(const Vector& given, const float* errors) : whitened(given) {
    float sum = 1;
    UNROLLED(j, FEATURES) {
      const float next = sum + given.at[j] * given.at[j], scale = rsqrtf(sum * next);
      cosine.at[j] = sum * scale, sine.at[j] = given.at[j] * scale, sum = next;
    }
    UNROLLED(k, OUTCOMES) step[k] = errors[k] / sum;
  }

  __device__ void column(Model& model, int i, int first_row) const {
    float gain = 0;
    UNROLLED(j, FEATURES) if (j >= first_row) {
      const float entry = model.root[j].at[i];
      model.root[j].at[i] = cosine.at[j] * entry - sine.at[j] * gain;
      gain += whitened.at[j] * entry;
    }
    UNROLLED(k, OUTCOMES) model.weights[k].at[i] += step[k] * gain;
  }
};

// For many trials: the model stays in one thread's registers.
extern "C" __global__ void __launch_bounds__(BLOCK) in_threads(
    const Vector* __restrict__ features, const float* __restrict__ means, int horizon,
    float budget, int n_trials, float* rewards) {
  const Job job = {horizon, budget};
  const int trial = blockIdx.x * BLOCK + threadIdx.x;
  if (trial >= n_trials) return;
  Model model;
  Pacing pacing;
  UNROLLED(i, FEATURES) start_column(model, i);
  for (int t = 0; t < horizon; t++) {
    const Draws draws = draw(trial, t);
    Vector whitened, fetched = load(features[draws.first_row]);
    float top = -1e38f, errors[OUTCOMES];
    unsigned row = 0;
#pragma unroll 1
    for (int arm = 0; arm < ARMS; arm++) {
      const Vector x = fetched;  // the next arm's load overlaps this arm's products
      fetched = load(features[draws.first_row + min(arm + 1, ARMS - 1)]);
      const float score = pacing.score(job, estimate(model, x, whitened));
      if (score > top) top = score, row = draws.first_row + arm;
    }
    const Estimate chosen = estimate(model, load(features[row]), whitened);
    if (!pacing.pay(job, chosen, means + row * OUTCOMES, draws, errors)) break;
    const Update update(whitened, errors);
    UNROLLED(i, FEATURES) update.column(model, i, i);
  }
  rewards[trial] = pacing.earned;
}

template <class T> __device__ inline T from_lane(int lane, const T& own) {
  unsigned words[sizeof(T) / 4];
  T found;
  memcpy(words, &own, sizeof(T));
  UNROLLED(i, (int)sizeof(T) / 4) words[i] = __shfl_sync(~0u, words[i], lane);
  memcpy(&found, words, sizeof(T));
  return found;
}

// For few trials: in a warp, each thread scores an arm and updates a column.
extern "C" __global__ void __launch_bounds__(BLOCK) in_warps(
    const Vector* __restrict__ features, const float* __restrict__ means, int horizon,
    float budget, int n_trials, float* rewards) {
  __shared__ Model models[BLOCK / 32];
  const Job job = {horizon, budget};
  const int trial = (blockIdx.x * BLOCK + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (trial >= n_trials) return;
  Model& model = models[threadIdx.x / 32];
  Pacing pacing;
  Draws ahead;
  if (lane < FEATURES) start_column(model, lane);
  for (int t = 0; t < horizon; t++) {
    if (t % 32 == 0) ahead = draw(trial, t + lane);
    const Draws draws = from_lane(t % 32, ahead);
    const unsigned row = draws.first_row + min(lane, ARMS - 1);
    struct { Estimate estimate; float means[OUTCOMES]; } own;
    Vector whitened, x = load(features[row]);
    UNROLLED(k, OUTCOMES) own.means[k] = means[row * OUTCOMES + k];
    __syncwarp();
    own.estimate = estimate(model, x, whitened);
    const int raw = __float_as_int(pacing.score(job, own.estimate));
    const int rank = raw < 0 ? raw ^ 0x7FFFFFFF : raw;  // in the order of the floats
    const int arm = __ffs(__ballot_sync(~0u, rank == __reduce_max_sync(~0u, rank))) - 1;
    const auto chosen = from_lane(arm, own);
    float errors[OUTCOMES];
    if (!pacing.pay(job, chosen.estimate, chosen.means, draws, errors)) break;
    const Update update(from_lane(arm, whitened), errors);
    __syncwarp();
    if (lane < FEATURES) update.column(model, lane, 0);
  }
  if (lane == 0) rewards[trial] = pacing.earned;
}

// The card's limit: CHAINS × DEPTH multiply-adds in each pass, and nothing else.
extern "C" __global__ void multiply_add(float* numbers, int n_passes) {
  const float factor = numbers[0];
  float chains[CHAINS], total = 0;
  UNROLLED(i, CHAINS) chains[i] = factor * (i + threadIdx.x);
  for (int pass = 0; pass < n_passes; pass++)
    UNROLLED(step, DEPTH) UNROLLED(i, CHAINS) chains[i] = fmaf(chains[i], factor, 1);
  UNROLLED(i, CHAINS) total += chains[i];
  if (total < 0) numbers[1] = total;  // never, but the compiler cannot know
}
