// The makers' headers, and what it means for one of our types to stand for one of theirs.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <dlpack/dlpack.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <stdio.h>

#include <tuple>
#include <type_traits>

#include "core/providers/cuda/cuda_resource.h"
#include "core/session/onnxruntime_c_api.h"

// cuBLAS as C sees it: without overloads, and without two headers that need more of the toolkit.
#include <cuComplex.h>
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#undef __cplusplus
#include <cublas_v2.h>

template <class T>
constexpr bool is_whole_number = std::is_integral_v<T> || std::is_enum_v<T>;
template <class T>
constexpr bool is_wide_number = std::is_arithmetic_v<T> && !std::is_same_v<const T, const char>;

template <class Function>
struct Signature;
template <class R, class... P, bool never_throws>
struct Signature<R(P...) noexcept(never_throws)> {
  using Result = R;
  template <size_t i>
  using Parameter = std::tuple_element_t<i, std::tuple<P...>>;
  static constexpr size_t count = sizeof...(P);
  static constexpr bool takes_words = ((is_whole_number<P> || std::is_pointer_v<P>) && ...);
};
template <class Function>
using SignatureOf = Signature<std::remove_pointer_t<Function>>;

template <class Ours, class Theirs>
constexpr bool stands_for();

template <class Ours, class Theirs, size_t... i>
constexpr bool takes_the_same(std::index_sequence<i...>) {
  return (stands_for<typename Ours::template Parameter<i>,
                     typename Theirs::template Parameter<i>>() && ...);
}

// A definition may leave out the last parameters, if it does not read them.
template <class Ours, class Theirs>
constexpr bool implements() {
  using A = Signature<Ours>;
  using B = Signature<Theirs>;
  if constexpr (A::count > B::count) return false;
  else
    return stands_for<typename A::Result, typename B::Result>() &&
           takes_the_same<A, B>(std::make_index_sequence<A::count>());
}

// Whether they are passed and stored alike. A pointer to void stands for any pointer.
template <class Ours, class Theirs>
constexpr bool stands_for() {
  using A = std::remove_cv_t<Ours>;
  using B = std::remove_cv_t<Theirs>;
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    using To = std::remove_pointer_t<A>;
    using TheirsTo = std::remove_pointer_t<B>;
    if constexpr (std::is_void_v<To> || std::is_void_v<TheirsTo>) return true;
    else if constexpr (std::is_class_v<TheirsTo>) return !is_wide_number<To>;  // a handle
    else return stands_for<To, TheirsTo>();
  } else if constexpr (std::is_function_v<A> && std::is_function_v<B>) {
    return Signature<A>::count == Signature<B>::count && implements<A, B>();
  } else if constexpr (is_whole_number<A> && (is_whole_number<B> || std::is_pointer_v<B>)) {
    return sizeof(A) == sizeof(B);
  } else {
    return std::is_same_v<A, B>;
  }
}

// Whether `value`, if it is passed as an enum, is one of these enumerators. A status is only
// ever handed back.
template <class Parameter, class... Constants>
constexpr bool is_named(long value, Constants... constants) {
  return !std::is_enum_v<Parameter> || std::is_same_v<Parameter, cudaError_t> ||
         ((std::is_same_v<Parameter, Constants> && long(constants) == value) || ...);
}
