// INT8 products on Intel's matrix registers. The sums are integers, so they equal `multiply_tile`'s.
//
// Two tiles of tokens, an upper and a lower, are multiplied at once. Registers 0 to 3 hold their sums, 4 and
// 5 a line of their inputs, and 6 and 7 a line of the panel's two vectors. It is assembly because GCC's
// intrinsics do not declare the memory that they read.

constexpr Size kAmxTokens = 8;  // Fewer wait for memory, and VNNI is as quick for them.

struct alignas(kLine) RegisterShapes {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

constexpr std::pair<Size, Size> kUnshaped;
inline thread_local auto shaped_heights = kUnshaped;  // Shaping is slow, so it is done only on a change.

inline void shape_registers(Size upper, Size lower) {
    if (std::exchange(shaped_heights, {upper, lower}) == std::pair(upper, lower)) return;
    const auto up = uint8_t(upper), low = uint8_t(std::max<Size>(lower, 1));  // No shape may be empty.
    const RegisterShapes shapes{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {up, up, low, low, up, low, kSteps, kSteps}};
    asm volatile("ldtilecfg %0" ::"m"(shapes));
}

// Gives the caller's thread its shapes back. ONNX Runtime relies on those that it set in an earlier call.
class BorrowedRegisters {
  public:
    BorrowedRegisters() { asm volatile("sttilecfg %0" : "=m"(found_)); }
    ~BorrowedRegisters() {
        if (std::exchange(shaped_heights, kUnshaped).first) asm volatile("ldtilecfg %0" ::"m"(found_));
    }

  private:
    RegisterShapes found_{};
};

template <int kRegister>
void load_register(const void* from, Size stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kRegister) : "memory");
}

template <int kRegister>
void store_register(float* to, Size stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(4 * stride), "i"(kRegister) : "memory");
}

inline void multiply_with_amx(Block& block, Panel panel, float* out, Size stride) {
    const Size lines = block.lines, height = block.height,
               ahead_bytes = round_up(ceil_div(line_bytes(Format::int8), ceil_div(block.tiles, 2)), kLine);
    auto ahead = reinterpret_cast<uintptr_t>(panel.next);
    for (Size first = 0; first < block.tokens; first += 2 * height, out += 2 * height * stride) {
        const Size count = std::min(2 * height, block.tokens - first), upper = std::min(height, count),
                   lower = count - upper;
        shape_registers(upper, lower);
        const float* inputs = block.first_line(first);
        const auto* weights = static_cast<const char*>(panel.weights);
        asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
        for (Size line = 0; line < lines; ++line, inputs += kTile * kSteps, weights += kSteps * panel.step) {
            for (const uintptr_t end = ahead + ahead_bytes; ahead < end; ahead += kLine)
                __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
            load_register<4>(inputs, kLine), load_register<6>(weights, panel.step);
            asm volatile("tdpbusd %tmm6, %tmm4, %tmm0");
            load_register<7>(weights + kLine, panel.step);
            asm volatile("tdpbusd %tmm7, %tmm4, %tmm1");
            if (!lower) continue;
            load_register<5>(inputs + lines * kTile * kSteps, kLine);
            asm volatile("tdpbusd %tmm6, %tmm5, %tmm2; tdpbusd %tmm7, %tmm5, %tmm3");
        }
        store_register<0>(out, stride), store_register<1>(out + kLanes, stride);
        if (!lower) continue;
        store_register<2>(out + height * stride, stride);
        store_register<3>(out + height * stride + kLanes, stride);
    }
}
