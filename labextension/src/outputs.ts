/** Gives a notebook the outputs that its kernel made while no browser was showing it. */

import { Cell, ICellModel, ICodeCellModel } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { IExecution, IHistory, Message } from './api';
import { size } from './format';

interface IFollowed {
  cell: ICodeCellModel;
  count: number | null;
  /** The positions of the outputs that each display id stands for. */
  displays: Map<string, number[]>;
}

export class MissedOutputs {
  constructor(private _context: NotebookPanel['context']) {
    NotebookActions.executionScheduled.connect(this._onScheduled, this);
  }

  dispose(): void {
    Signal.clearData(this);
  }

  /** After a lost connection the history is needed again, but only for the cells that were being followed. */
  get needsHistory(): boolean {
    return !this._hasHistory || this._followed.size > 0;
  }

  /** Begin again, for another kernel. */
  reset(): void {
    this.endAll();
    this._hasHistory = false;
  }

  /** Note that the kernel has lost the cells that it had been sent. */
  endAll(): void {
    [...this._followed.keys()].forEach(id => this._end(id));
  }

  adopt(history: IHistory): void {
    const savedAt = Date.parse(this._context.contentsModel?.last_modified ?? '') / 1000;
    const queued = new Set(history.queued);
    const wasFollowed = new Set(this._followed.keys());
    this.endAll();
    for (const [cell, execution] of this._match([...history.cells, ...history.queued])) {
      const isOpen = execution.running || queued.has(execution);
      // A cell that had ended when the file was saved is as its user saved it, even if they had cleared it.
      const isMissed = this._hasHistory ? wasFollowed.has(execution.id) : isOpen || !(execution.ended <= savedAt);
      if (isMissed && !this._runHere.has(cell)) {
        this._show(cell, execution, history.messages[execution.id], isOpen);
      }
    }
    this._hasHistory = true;
  }

  add(id: string, [type, content]: Message): void {
    const followed = this._followed.get(id);
    if (!followed || followed.cell.isDisposed) {
      return;
    }
    const { outputs } = followed.cell;
    const { transient, ...shown } = content;
    const display = (transient as { display_id?: string } | undefined)?.display_id ?? '';
    if (type === 'execute_input') {
      followed.count = content.execution_count as number;
    } else if (type === 'status' && content.execution_state === 'idle') {
      this._end(id);
    } else if (type === 'clear_output') {
      outputs.clear(Boolean(content.wait));
      followed.displays.clear();
    } else if (type === 'update_display_data') {
      for (const index of followed.displays.get(display) ?? []) {
        outputs.set(index, { ...shown, output_type: 'display_data' });
      }
    } else if (['stream', 'display_data', 'execute_result', 'error'].includes(type)) {
      outputs.add({ ...shown, output_type: type });
      if (display) {
        followed.displays.set(display, [...(followed.displays.get(display) ?? []), outputs.length - 1]);
      }
    }
  }

  /** Pair each cell with its last execution, unless the cell has been edited since. */
  private _match(executions: IExecution[]): [ICodeCellModel, IExecution][] {
    const cells = [...this._context.model.cells].filter(cell => cell.type === 'code') as ICodeCellModel[];
    const last = new Map(executions.filter(one => one.cell_id).map(one => [one.cell_id, one]));
    // A file in an old format has no ids, so its cells get new ones each time. Those go by their code, if it is unique.
    const ids = new Set(cells.map(cell => cell.id));
    const byCode = new Map([...last.values()].filter(one => !ids.has(one.cell_id)).map(one => [one.code, one]));
    const strangers = cells.filter(cell => !last.has(cell.id)).map(cell => cell.sharedModel.getSource());
    const isOldFormat = ![...ids].some(id => last.has(id)) && this._context.model.nbformatMinor < 5;
    return cells.flatMap((cell): [ICodeCellModel, IExecution][] => {
      const code = cell.sharedModel.getSource();
      const isUnique = strangers.indexOf(code) === strangers.lastIndexOf(code);
      const execution = last.get(cell.id) ?? (isOldFormat && isUnique ? byCode.get(code) : undefined);
      return execution?.code === code ? [[cell, execution]] : [];
    });
  }

  private _show(cell: ICodeCellModel, execution: IExecution, messages: Message[] | undefined, isOpen: boolean): void {
    cell.clearExecution();
    cell.trusted = true; // These outputs are from the user's own kernel, as if they had just run the cell.
    if (execution.cut) {
      const text = `[raykernels] ${size(execution.cut)} of this cell's output was not kept while the notebook was closed.\n`;
      cell.outputs.add({ output_type: 'stream', name: 'stderr', text });
    }
    if (isOpen) {
      cell.executionState = 'running';
      this._followed.set(execution.id, { cell, count: execution.execution_count, displays: new Map() });
      messages?.forEach(message => this.add(execution.id, message));
    } else {
      execution.outputs.forEach(output => cell.outputs.add(output));
      cell.executionCount = execution.execution_count;
    }
  }

  private _end(id: string): void {
    const followed = this._followed.get(id);
    this._followed.delete(id);
    if (followed && !followed.cell.isDisposed) {
      followed.cell.executionCount = followed.count;
      followed.cell.executionState = 'idle';
    }
  }

  private _onScheduled(_: unknown, { cell }: { cell: Cell }): void {
    this._runHere.add(cell.model);
    for (const [id, followed] of this._followed) {
      if (followed.cell === cell.model) {
        this._followed.delete(id);
      }
    }
  }

  private _hasHistory = false;
  private _followed = new Map<string, IFollowed>();
  /** The cells that this browser has run, and whose outputs JupyterLab therefore gets by itself. */
  private _runHere = new WeakSet<ICellModel>();
}
