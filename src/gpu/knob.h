#pragma once
#include <cstdlib>
#define KNOB(name, usual) (std::getenv("K_" name) != nullptr ? std::atoi(std::getenv("K_" name)) : (usual))
