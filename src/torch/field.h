// What an operator's list of fields says about each: see operator.h.
#pragma once

#include <array>
#include <type_traits>

namespace tenon::torch {

/// The member's C++ type gives the rest.
struct Field {
  const char* member = nullptr;
  const char* name = member;   ///< In the schema
  const char* label = member;  ///< In errors
  char written = 0;            ///< For an output, its letter in `Tensor(a!)`, unique in the operator
  bool optional = false;       ///< A tensor that may be None
  bool symbolic = false;       ///< An integer that may change without a new trace
  bool defaulted = false;      ///< A last flag, float or optional tensor, which a call may leave out
};

template <class T>
concept Choice = std::is_enum_v<T>;

/// An enum is passed as a string. Specialise this with an array of the strings, in the order of its values.
template <Choice Enum>
inline constexpr auto kChoices = nullptr;

}  // namespace tenon::torch
