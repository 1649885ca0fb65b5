// The whole public API.
#pragma once

#include "tenon/activation.h"
#include "tenon/attention.h"
#include "tenon/cache.h"
#include "tenon/delta.h"
#include "tenon/gate.h"
#include "tenon/gemm.h"
#include "tenon/mla.h"
#include "tenon/moe.h"
#include "tenon/norm.h"
#include "tenon/packed.h"
#include "tenon/quant.h"
#include "tenon/rope.h"
#include "tenon/routing.h"
#include "tenon/sparse.h"
