// What the checks of check_abi.py are written in.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <type_traits>

using c_char = char;
using c_int = int;
using c_uchar = unsigned char;
using c_uint = unsigned;
using c_ulonglong = unsigned long long;
using c_ushort = unsigned short;
using c_void = void;
using f32 = float;
using i8 = std::int8_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using usize = std::size_t;

// A type as far as a call depends on it. Enums, integers and pointers to something opaque count by
// their size alone; other pointers count by what they point to.
template <std::size_t> struct Word;
template <class T> struct Shape { using Is = T; };
template <class T> using ShapeOf = typename Shape<std::remove_cv_t<T>>::Is;

template <class T> requires std::is_integral_v<T> || std::is_enum_v<T>
struct Shape<T> { using Is = Word<sizeof(T)>; };

template <class T> struct Shape<T*> { using Is = Word<sizeof(T*)>; };

template <class T> requires requires { sizeof(T); } && std::is_object_v<T>
struct Shape<T*> { using Is = ShapeOf<T>*; };

template <class Result, class... Arguments, bool Quiet>
struct Shape<Result(Arguments...) noexcept(Quiet)> {
    using Is = ShapeOf<Result>*(ShapeOf<Arguments>*...);
};

template <class Ours, class Theirs>
constexpr bool alike = std::is_same_v<ShapeOf<Ours>, ShapeOf<Theirs>>;

#define SPELLING(name) #name
#define EXPANDS_TO(name, text) (std::string_view(SPELLING(name)) == text)

#define SAME_FIELD(Ours, Theirs, field)                    \
    (offsetof(Ours, field) == offsetof(Theirs, field) &&   \
     sizeof(Ours::field) == sizeof(Theirs::field))

inline bool failed = false;

inline void expect(const char* name, bool agrees) {
    if (!agrees) std::fprintf(stderr, "%s differs from the header\n", name);
    failed |= !agrees;
}
