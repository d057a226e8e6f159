#include <algorithm>
#include <numeric>

#include "core/copy.h"
#include "harness.h"
#include "rabbet/detail/parallel.h"
#include "rabbet/mhc.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Core);

/// Byte offsets of the elements, in row-major order.
std::vector<int64_t> offsets_of(const TensorView& view) {
  std::vector<int64_t> offsets = {0};
  for (int axis = 0; axis < view.ndim(); ++axis) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < view.shape[axis]; ++i) {
        longer.push_back(offset + i * view.strides[axis] * size_of(view.dtype));
      }
    }
    offsets = longer;
  }
  return offsets;
}

struct Layout {
  Dims strides;
  int64_t origin_bytes;
  int64_t bytes;
};

/// The axes in any order, some reversed or with gaps, at any alignment.
Layout random_layout(std::mt19937& engine, const Dims& shape, int64_t element) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), engine);
  const int64_t shift = engine() % 3 == 0 ? static_cast<int64_t>(engine() % 16) : 0;
  Layout layout{shape, shift, 0};
  int64_t stride = 1;
  for (const int axis : order) {
    stride *= engine() % 5 == 0 ? 2 : 1;
    const bool reversed = engine() % 5 == 0;
    layout.strides[axis] = reversed ? -stride : stride;
    if (reversed) layout.origin_bytes += (shape[axis] - 1) * stride * element;
    stride *= shape[axis];
  }
  layout.bytes = stride * element + shift;
  return layout;
}

TEST_P(Core, CopiesBetweenAnyLayouts) {
  constexpr DType kDTypes[] = {DType::kUInt8, DType::kFloat16, DType::kInt32, DType::kComplex128};
  std::mt19937 engine(0);
  for (int trial = 0; trial < 60; ++trial) {
    const DType dtype = kDTypes[trial % 4];
    Dims shape;
    for (int axis = 0; axis < trial % 7; ++axis) {
      shape.push_back(1 + static_cast<int64_t>(engine() % (axis < 2 && trial % 7 < 4 ? 90 : 3)));
    }
    const auto view_of = [&](const Layout& layout, const TensorView& memory) {
      return TensorView(static_cast<char*>(memory.data) + layout.origin_bytes, dtype, shape,
                        layout.strides, device);
    };
    const Layout in = random_layout(engine, shape, size_of(dtype));
    const Layout out = random_layout(engine, shape, size_of(dtype));
    const auto source = random_integers<uint8_t>(in.bytes, 1, 255);
    std::vector<uint8_t> expected(out.bytes);
    const TensorView target = put(expected);
    const TensorView from = view_of(in, put(source));
    const TensorView to = view_of(out, target);

    detail::copy(to, from, {detail::device_caps("test", device)});

    const auto from_offsets = offsets_of(from);
    const auto to_offsets = offsets_of(to);
    for (size_t i = 0; i < to_offsets.size(); ++i) {
      std::memcpy(&expected[out.origin_bytes + to_offsets[i]],
                  &source[in.origin_bytes + from_offsets[i]], size_of(dtype));
    }
    ASSERT_EQ(get<uint8_t>(target), expected) << shape << from.strides << to.strides;
  }
}

TEST_P(Core, TransposesAlignedMatricesWithRaggedEdges) {
  for (const DType dtype : {DType::kUInt8, DType::kFloat16, DType::kInt32}) {
    for (const Dims& shape : {Dims{1, 72, 136}, Dims{3, 37, 75}, Dims{300, 4, 4}, Dims{70, 3, 9}}) {
      const int64_t size = size_of(dtype);
      const int64_t from_pitch = detail::round_up(shape[1], 8);
      const int64_t to_pitch = detail::round_up(shape[2], 8);
      const auto source = random_integers<uint8_t>(shape[0] * shape[2] * from_pitch * size, 1, 255);
      std::vector<uint8_t> expected(shape[0] * shape[1] * to_pitch * size);
      const TensorView target = put(expected);
      const TensorView from(put(source).data, dtype, shape, {shape[2] * from_pitch, 1, from_pitch},
                            device);
      const TensorView to(target.data, dtype, shape, {shape[1] * to_pitch, to_pitch, 1}, device);

      detail::copy(to, from, {detail::device_caps("test", device)});

      const auto from_offsets = offsets_of(from);
      const auto to_offsets = offsets_of(to);
      for (size_t i = 0; i < to_offsets.size(); ++i) {
        std::memcpy(&expected[to_offsets[i]], &source[from_offsets[i]], size);
      }
      ASSERT_EQ(get<uint8_t>(target), expected) << dtype << shape;
    }
  }
}

TEST_P(Core, CopyingToAlignedRowsLeavesWhatIsBetweenThem) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kPitch = 48;
  for (int64_t length = 1; length < kPitch; ++length) {
    const auto source = random_integers<uint8_t>(kRows * length, 1, 255);
    std::vector<uint8_t> expected(kRows * kPitch);
    const TensorView target = put(expected);
    detail::copy({target.data, DType::kUInt8, {kRows, length}, {kPitch, 1}, device},
                 put(source, {kRows, length}), {detail::device_caps("test", device)});
    for (int64_t row = 0; row < kRows; ++row) {
      std::memcpy(&expected[row * kPitch], &source[row * length], length);
    }
    ASSERT_EQ(get<uint8_t>(target), expected) << length;
  }
}

TEST_P(Core, RefusesABadContextBeforeWriting) {
  const TensorView out = poisoned<float>({2, 2});
  const mhc::SinkhornArgs args{put(std::vector<float>(4), {2, 2}).transposed(), out};
  const size_t bytes = mhc::sinkhorn_workspace(args);
  ASSERT_GT(bytes, 0U);
  EXPECT_THROW(mhc::sinkhorn(args, context(bytes - 1)), ValueError);

  Context elsewhere = context(bytes);
  elsewhere.device = device.is_cuda() ? Device::cpu() : Device::cuda();
  EXPECT_THROW(mhc::sinkhorn(args, elsewhere), ValueError);
  EXPECT_THROW(mhc::sinkhorn({{nullptr, DType::kFloat32, {2, 2}, device}, out}, context(0)),
               ValueError);
  EXPECT_EQ(get<float>(out), std::vector<float>(4, -99));
}

TEST(Views, RefuseWhatCannotExist) {
  EXPECT_THROW(TensorView(nullptr, DType::kInt8, {-1}), ValueError);
  EXPECT_THROW(TensorView(nullptr, DType::kInt32, {INT32_MAX, INT32_MAX}), ValueError);
  EXPECT_THROW(TensorView(nullptr, DType::kInt8, {2, 2}, Dims{1}), ValueError);
  EXPECT_THROW(Dims(std::vector<int64_t>(kMaxDims + 1)), ValueError);
}

TEST(Devices, AGpuThatCannotBeUsedIsAValueErrorThatSaysWhy) {
  const TensorView view(nullptr, DType::kFloat32, {2, 2}, Device::cuda(99));
  const std::string cause = devices().size() > 1 ? "CUDA finds" : gpu_problem();
  ASSERT_FALSE(cause.empty());
  try {
    (void)mhc::sinkhorn_workspace({view, view});
    FAIL() << "nothing was thrown";
  } catch (const ValueError& error) {
    EXPECT_NE(std::strstr(error.what(), cause.c_str()), nullptr) << error.what();
  }
}

TEST(ParallelFor, CoversEachIndexOnceInRangesThatStartAtTheGrain) {
  const int before = num_threads();
  for (const int threads : {1, 3, 70}) {
    set_num_threads(threads);
    for (const int64_t count : {0, 1, 7, 8, 1000}) {
      std::vector<int> visits(count);
      detail::parallel_for(count, 7, [&](int64_t begin, int64_t end) {
        EXPECT_EQ(begin % 7, 0);
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      EXPECT_EQ(visits, std::vector<int>(count, 1));
    }
  }
  set_num_threads(before);
}

TEST(ParallelFor, ANestedCallDoesEveryShareWithATeamOfOne) {
  const int before = num_threads();
  set_num_threads(3);
  std::vector<std::vector<int>> visits(3, std::vector<int>(50));
  detail::parallel_for(3, 1, [&](int64_t outer, int64_t /*end*/) {
    detail::parallel_for(50, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++visits[outer][i];
    });
  });
  EXPECT_EQ(visits, std::vector(3, std::vector<int>(50, 1)));
  set_num_threads(before);
}

}  // namespace
}  // namespace rabbet::test
