// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What every process of the daemon needs: system calls, the log, the limits and the sandbox.

pub mod limits;
pub mod logging;
pub mod sandbox;
pub mod sys;
