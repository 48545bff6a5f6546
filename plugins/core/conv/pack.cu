// Copies x and the weights into the layout that the product reads, where they do not have it already.
#include "core/conv/plan.h"
#include "core/conv/split_float.cuh"
#include "core/launch.cuh"

namespace dk {
namespace {

// A warp reads along 16 pixels, and writes two octets of each at a time: whole sectors on both sides.
constexpr int kThreads = 128, kBlockPixels = kThreads / 2, kThreadOctets = 4, kBlockOctets = 2 * kThreadOctets;

struct PackJob {
  Tensor from;
  PixelList to;
  int pixels, octets;  // the latter in a pixel
  bool splits_floats;
  Divisor width, height, blocks_across;

  DK_INLINE int64_t blocks() const { return int64_t{ceil_div(pixels, kBlockPixels)} * blocks_across.value; }
};

template <class Element>
__device__ __forceinline__ void pack_block(const PackJob& job, unsigned block, int segment_channels,
                                           Divisor segment_octets) {
  int down, across, rows, image, y, x;
  job.blocks_across(down, across, block);
  const int pixel = down * kBlockPixels + threadIdx.x / 2, first_octet = across * kBlockOctets + threadIdx.x % 2;
  if (pixel >= job.pixels) return;
  job.width(rows, x, pixel);
  job.height(image, y, rows);
  const Element* first = job.from.as<Element>() + job.from.at(image, 0, y, x);
  const int64_t stride = job.from.strides[1];

  Element values[kThreadOctets][kOctet];
#pragma unroll
  for (int part = 0; part < kThreadOctets; ++part) {
    int segment, within;
    segment_octets(segment, within, first_octet + 2 * part);
    const int count = first_octet + 2 * part < job.octets ? segment_channels - within * kOctet : 0;
    const Element* from = first + (segment * segment_channels + within * kOctet) * stride;
#pragma unroll
    for (int i = 0; i < kOctet; ++i, from += stride) values[part][i] = i < count ? *from : Element{};
  }
  using Octet = Pack<Element, kOctet>;
  auto* to = reinterpret_cast<Octet*>(const_cast<char*>(job.to.data) + uint64_t(pixel) * job.to.pitch) + first_octet;
#pragma unroll
  for (int part = 0; part < kThreadOctets; ++part) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet[i] = values[part][i];
    if (first_octet + 2 * part >= job.octets) break;
    if constexpr (sizeof(Element) == 4) {
      if (job.splits_floats) {  // two neighbouring octets keep their high parts together, and then their low parts
        const auto [high, low] = split_floats(octet);
        auto* vectors = reinterpret_cast<uint4*>(to + 2 * part) - first_octet % 2;
        vectors[0] = as_bits<uint4>(high), vectors[2] = as_bits<uint4>(low);
        continue;
      }
    }
    to[2 * part] = octet;
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ PackJob weight, const __grid_constant__ PackJob x, int segment_channels,
                Divisor segment_octets) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned weight_blocks = weight.blocks();
  if (blockIdx.x < weight_blocks)
    pack_block<Element>(weight, blockIdx.x, segment_channels, segment_octets);
  else
    pack_block<Element>(x, blockIdx.x - weight_blocks, segment_channels, segment_octets);
}

}  // namespace

bool pack_operands(const ConvProblem& problem, const ConvPlan& plan, const Launch& launch) {
  const auto job = [](const Tensor& from, PixelList to, bool wanted, bool splits_floats) {
    const int64_t pixels = wanted ? from.shape[0] * from.shape[2] * from.shape[3] : 0;
    require(pixels < kMaxPlane, "Co * kh * kw must be below ", kMaxPlane);
    const int octets = to.pitch / (kOctet * element_size(from.dtype));
    return PackJob{from,
                   to,
                   int(octets ? pixels : 0),
                   octets,
                   splits_floats,
                   Divisor(int(from.shape[3])),
                   Divisor(int(from.shape[2])),
                   Divisor(ceil_div(octets, kBlockOctets))};
  };
  const PackJob weight = job(problem.weight, plan.weight, plan.packs_weight, true);
  const PackJob x = job(problem.x, plan.x, plan.packs_x, false);
  const int64_t blocks = weight.blocks() + x.blocks();
  const int channels = plan.reduction.segment_channels;
  if (blocks)
    launch_kernel(problem.x.dtype == DK_FLOAT32 ? pack_kernel<float> : pack_kernel<uint16_t>, {blocks, kThreads},
                  launch.stream, weight, x, channels,
                  Divisor(round_up(channels, channel_multiple(problem.x.dtype)) / kOctet));
  return blocks;
}

}  // namespace dk
